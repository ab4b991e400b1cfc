# For Moorage's chart, with an image that has this plugin.
config:
  plugins:
    labshare: {enabled: true}
rbac:
  extraRules:
  - {apiGroups: [labshare.example.com], resources: [labs, experiments], verbs: [list, watch]}
  - {apiGroups: [labshare.example.com], resources: [labs/status, experiments/status], verbs: [patch]}
