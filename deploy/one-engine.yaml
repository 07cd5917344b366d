# One engine with its checkpoints on a local disk. See docs/kubernetes.md.
apiVersion: v1
kind: Service
metadata:
  name: kvresume
spec:
  selector: {app: kvresume}
  ports:
    - {name: http, port: 8000}
    - {name: status, port: 8377}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvresume
spec:
  serviceName: kvresume
  replicas: 1
  selector:
    matchLabels: {app: kvresume}
  template:
    metadata:
      labels: {app: kvresume}
    spec:
      terminationGracePeriodSeconds: 150  # the preStop sleep, --shutdown-timeout and 20 s to exit
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named vllm would set VLLM_PORT
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch  # or each start makes every page group-readable
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: engine
          image: kvresume:0.1.0
          args:
            - meta-llama/Llama-3.1-8B-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=120
            - --kv-transfer-config
            - >-
              {"kv_connector_extra_config": {
              "host_memory": "64GiB",
              "store": "/data/kv",
              "store_size": "500GiB",
              "store_lifetime": "7d",
              "status_host": "0.0.0.0"}}
          env:
            - {name: HF_HOME, value: /data/huggingface}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: kvresume, key: api-key}
            - {name: KVRESUME_API_KEY, value: $(VLLM_API_KEY)}  # for `kvresume verify`
            - name: KVRESUME_STATUS_TOKEN
              valueFrom:
                secretKeyRef: {name: kvresume, key: status-token}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: kvresume, key: hub-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: status, containerPort: 8377}
          resources:
            # host_memory, /dev/shm, and 24 GiB for vLLM's own processes.
            requests: {cpu: "8", memory: 96Gi}
            limits: {memory: 96Gi, nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: 10}  # after SIGTERM, vLLM aborts new requests
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: local-nvme  # yours. It must not be a network file system
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 600Gi}  # store_size and the weights
---
# vLLM's API key guards only some of its routes, and none of its internal ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvresume
spec:
  podSelector:
    matchLabels: {app: kvresume}
  ingress:
    - from:
        - podSelector:
            matchLabels: {kvresume-client: "true"}
      ports: [{port: http}, {port: status}]
