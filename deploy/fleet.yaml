# Engines that share their checkpoints on Redis, behind vllm-router. See docs/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvresume-engine
spec:
  replicas: 4
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # an update needs no spare GPU
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: kvresume-engine}
  template:
    metadata:
      labels: {app: kvresume-engine}
    spec:
      terminationGracePeriodSeconds: 150  # the preStop sleep, --shutdown-timeout and 20 s to exit
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named vllm would set VLLM_PORT
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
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
              "store": "redis://kvresume-redis:6379",
              "store_size": "96GiB",
              "store_lifetime": "7d",
              "status_host": "0.0.0.0"}}
          env:
            - name: KVRESUME_STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: kvresume, key: redis-password}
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
            requests: {cpu: "8", memory: 96Gi, ephemeral-storage: 40Gi}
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
            - {name: cache, mountPath: /home/vllm/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache  # the weights
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvresume-engine
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: kvresume-engine}
---
# The engines have no API key, as vllm-router drops it on /v1/responses and /v1/messages.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvresume-engine
spec:
  podSelector:
    matchLabels: {app: kvresume-engine}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: kvresume-router}
        - podSelector:
            matchLabels: {kvresume-client: "true"}
      ports: [{port: http}, {port: status}]
---
apiVersion: v1
kind: Service
metadata:
  name: kvresume-redis
spec:
  selector: {app: kvresume-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvresume-redis
spec:
  serviceName: kvresume-redis
  replicas: 1
  selector:
    matchLabels: {app: kvresume-redis}
  template:
    metadata:
      labels: {app: kvresume-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8
          # The password goes through standard input, so that no process's arguments show it.
          command: [sh, -c]
          args:
            - |
              exec redis-server - <<END
              requirepass "${REDIS_PASSWORD:?}"
              maxmemory 128gb
              maxmemory-policy noeviction
              save ""
              END
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: kvresume, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: "2", memory: 144Gi}
            limits: {memory: 144Gi}
          readinessProbe:
            tcpSocket: {port: redis}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvresume-redis
spec:
  podSelector:
    matchLabels: {app: kvresume-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: kvresume-engine}
      ports: [{port: redis}]
---
apiVersion: v1
kind: Service
metadata:
  name: kvresume-router
spec:
  selector: {app: kvresume-router}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvresume-router
spec:
  replicas: 1  # each replica would bind sessions to engines by itself
  selector:
    matchLabels: {app: kvresume-router}
  template:
    metadata:
      labels: {app: kvresume-router}
    spec:
      terminationGracePeriodSeconds: 150
      serviceAccountName: kvresume-router
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: vllm-router:0.1.17
          args:
            - --host=0.0.0.0
            - --port=8000
            - --policy=kv_aware
            - --kv-aware-session-affinity-ttl-secs=3600
            - --health-check-interval-secs=5
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --selector=app=kvresume-engine
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
# The router's port also serves /add_worker, with no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvresume-router
spec:
  podSelector:
    matchLabels: {app: kvresume-router}
  ingress:
    - from:
        - podSelector:
            matchLabels: {kvresume-client: "true"}
      ports: [{port: http}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kvresume-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kvresume-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kvresume-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kvresume-router}
subjects:
  - {kind: ServiceAccount, name: kvresume-router}
