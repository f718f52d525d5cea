# Two replicas, each on two nodes of eight GPUs, under KubeRay 1.5.1 or later. This has not been run on Kubernetes.
#
# Make these first:
# - An image with Ray, the engine and Tidegate.
# - A volume claim `models` that all pods can read, and one `tidegate-state` for pins and boot reports.
# - kubectl create secret generic tidegate --from-literal=admin-token="$(openssl rand -hex 32)"
#
# Clients use the Service `chat`. It selects the pod whose host name `placement` gives for the first worker.
apiVersion: v1
kind: ConfigMap
metadata: {name: tidegate-chat}
data:
  chat.yaml: |
    name: chat
    engine: vllm
    model: /models/DeepSeek-V3.2
    parallel: {tp: 16, dcp: 4, nodes: 2}
    replicas: 2   # the group `others` needs a pod for every node but the first
    placement: [{address: chat-first}, {}]   # of the first replica; by name, since a new pod has a new address
    listen: 0.0.0.0:8000
    state_dir: /state
    admin: {listen: 0.0.0.0:50051, token_file: /secret/admin-token}
    metrics: {listen: 0.0.0.0:9400}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: chat}
spec:
  entrypoint: tidegate serve /config/chat.yaml
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "60"}
  shutdownAfterJobFinishes: true
  backoffLimit: 3   # if the job fails, as it does when the head's pod is lost, start a new cluster
  rayClusterSpec:
    rayVersion: "2.61.0"   # that of the image
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-gpus: "0", object-store-memory: "83886080", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example.com/tidegate-vllm:latest
              resources:
                limits: {cpu: "2", memory: 4Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: admin, containerPort: 50051}
                - {name: tidegate-stats, containerPort: 9400}
              volumeMounts:
                - {name: models, mountPath: /models, readOnly: true}   # the controller reads config.json
                - {name: state, mountPath: /state}
                - {name: config, mountPath: /config}
                - {name: secret, mountPath: /secret}
          volumes:
            - {name: models, persistentVolumeClaim: {claimName: models}}
            - {name: state, persistentVolumeClaim: {claimName: tidegate-state}}
            - {name: config, configMap: {name: tidegate-chat}}
            - {name: secret, secret: {secretName: tidegate}}
    workerGroupSpecs:
      - groupName: first
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {object-store-memory: "83886080"}
        template:
          metadata:
            labels: {tidegate: chat, tidegate-gateway: chat}
          spec:
            hostname: chat-first
            containers: &containers
              - name: ray-worker
                image: registry.example.com/tidegate-vllm:latest
                env:
                  - {name: RAY_memory_monitor_refresh_ms, value: "0"}
                  - {name: RAY_worker_niceness, value: "0"}
                  - {name: RAY_worker_oom_score_adjustment, value: "0"}
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: models, mountPath: /models, readOnly: true}
                  - {name: state, mountPath: /state}   # the engine's log
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes: &volumes
              - {name: models, persistentVolumeClaim: {claimName: models}}
              - {name: state, emptyDir: {}}
              - {name: shared-memory, emptyDir: {medium: Memory}}
      - groupName: others
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {object-store-memory: "83886080"}
        template:
          metadata:
            labels: {tidegate: chat}
          spec: {containers: *containers, volumes: *volumes}
---
apiVersion: v1
kind: Service
metadata: {name: chat}
spec:
  selector: {tidegate-gateway: chat}
  publishNotReadyAddresses: true   # the gateway holds requests while the engine is away
  ports:
    - {name: http, port: 8000}
