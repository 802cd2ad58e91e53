apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels: {staygpu.watch: "true"}
    spec:
      serviceAccountName: staygpu
      automountServiceAccountToken: false # only the sidecar gets the token
      shareProcessNamespace: true # to see the runners, and whether they are working
      initContainers:
        - name: staygpu
          image: staygpu:0.3.0
          imagePullPolicy: IfNotPresent
          restartPolicy: Always # makes it a sidecar
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: STAYGPU_CONTAINER, value: ollama}
            - {name: STAYGPU_RESTART_MARKER, value: /run/staygpu/restart}
            # NVML, without taking a GPU from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports: [{name: staygpu, containerPort: 11487}]
          livenessProbe: {httpGet: {path: /healthz, port: staygpu}, periodSeconds: 30, timeoutSeconds: 5}
          resources:
            requests: {cpu: 10m, memory: 96Mi}
            limits: {cpu: "1", memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: staygpu-state, mountPath: /var/lib/staygpu}
            - {name: staygpu-marker, mountPath: /run/staygpu}
            - {name: staygpu-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      containers:
        - name: ollama
          # Fails only while the marker exists, so a dead sidecar restarts nothing. Nor should a slow node.
          livenessProbe:
            $patch: replace
            exec: {command: [sh, -c, "test ! -e /run/staygpu/restart"]}
            periodSeconds: 5
            failureThreshold: 2
            timeoutSeconds: 60
          lifecycle:
            postStart: {exec: {command: [sh, -c, "rm -f /run/staygpu/restart"]}}
          volumeMounts: [{name: staygpu-marker, mountPath: /run/staygpu}]
      volumes:
        - {name: staygpu-state, emptyDir: {}}
        - {name: staygpu-marker, emptyDir: {}}
        - name: staygpu-token
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3607}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
