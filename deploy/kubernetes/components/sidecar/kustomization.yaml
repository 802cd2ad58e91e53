# Adds staygpu to each Deployment that is labelled staygpu.watch=true and has a container named ollama.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [role.yaml]
patches:
  - path: patch.yaml
    target: {kind: Deployment, labelSelector: staygpu.watch=true}
