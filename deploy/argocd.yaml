# Moorage itself. Put in your own repository and image.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: moorage
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/moorage.git
    targetRevision: main
    path: deploy/chart
    helm:
      valuesObject:
        image:
          repository: images.example.com/moorage
        serve: [kueue]
        crds:
          dialects: [kueue]
  destination:
    server: https://kubernetes.default.svc
    namespace: moorage-system
  syncPolicy:
    # RespectIgnoreDifferences is not needed: the chart renders no caBundle, so a sync leaves them alone.
    syncOptions: [CreateNamespace=true]
  # The replicas publish their certificates here.
  ignoreDifferences:
    - group: admissionregistration.k8s.io
      kind: MutatingWebhookConfiguration
      name: moorage
      jqPathExpressions: [".webhooks[]?.clientConfig.caBundle"]
    - group: apiextensions.k8s.io
      kind: CustomResourceDefinition
      jsonPointers: [/spec/conversion/webhook/clientConfig/caBundle]
    - group: apiregistration.k8s.io
      kind: APIService
      name: v1.insight.moorage.dev
      jsonPointers: [/spec/caBundle]
