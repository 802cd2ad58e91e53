# Keeps the models when the pod is replaced. For one replica, or for several on one node.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: ollama}
      spec:
        template:
          spec:
            volumes:
              - {name: models, emptyDir: null, persistentVolumeClaim: {claimName: ollama-models}}
