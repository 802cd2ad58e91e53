# Ollama with staygpu, in a namespace of their own: kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: staygpu
resources: [ollama.yaml]
components:
  - components/sidecar
  # - components/nvidia-runtime-class # needed if `kubectl get runtimeclass nvidia` lists one
  # - components/monitoring # needs the Prometheus Operator
  # - components/persistent-models # needs a default storage class
images:
  # - {name: ollama/ollama, newTag: 0.24.0} # to stay on one release
  - {name: staygpu, newName: staygpu} # put the image where your nodes can pull it, and name it here
