apiVersion: v1
kind: Namespace
metadata:
  name: staygpu
  labels: {pod-security.kubernetes.io/warn: restricted}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ollama
  labels: {staygpu.watch: "true"}
spec:
  replicas: 1
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}} # there may be no spare GPU
  selector:
    matchLabels: {app.kubernetes.io/name: ollama}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ollama}
    spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ollama
          image: ollama/ollama:latest
          imagePullPolicy: IfNotPresent # or each restart of the container could bring another release
          env: [{name: HOME, value: /home/ollama}]
          ports: [{name: api, containerPort: 11434}]
          readinessProbe: {tcpSocket: {port: api}, periodSeconds: 5}
          resources:
            requests: {cpu: 250m, memory: 2Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: models, mountPath: /home/ollama}]
      volumes:
        - {name: models, emptyDir: {}} # outlives a restart of the container, but not the pod
---
apiVersion: v1
kind: Service
metadata:
  name: ollama
spec:
  selector: {app.kubernetes.io/name: ollama}
  ports: [{name: api, port: 11434, targetPort: api}]
