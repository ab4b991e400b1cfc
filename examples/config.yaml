schedulerNames: [moorage]
plugins:
  packing:
    weight: 2
    settings:
      strategy: spread
      weights: {memory: 2}
  host-ports:
    enabled: true
order: [resources]
log:
  retention: 3d
  maxSize: 512Mi
