apiVersion: v1
kind: ConfigMap
metadata: {name: flags}
data:
  decode.yaml: |
    model-path: Qwen/Qwen3-32B-FP8
    tp-size: 2
    mem-fraction-static: 0.75
---
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata: {name: qwen-h200}
spec:
  env:
    - {name: MODEL, value: Qwen/Qwen3-32B-FP8}
  components:
    - name: Frontend
      type: frontend
      replicas: 2
      podTemplate:
        spec:
          containers:
            - name: main
              env:
                - {name: DYN_ROUTER_MODE, value: kv}
    - name: prefill
      type: prefill
      replicas: 3
      podTemplate:
        spec:
          containers:
            - name: main
              image: nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.3.0
              command: [bash, -c]
              args:
                - |
                  set -eu
                  ulimit -l unlimited
                  export UCX_TLS=rc,cuda_copy
                  export UCX_NET_DEVICES="$(find-the-nics)"
                  exec python3 -m dynamo.sglang --model-path "${MODEL}" --tp 1 \
                    --disaggregation-mode prefill --port 9000 \
                    --kv-events-config '{"publisher": "zmq", "endpoint": "tcp://*:5557"}' > /logs/out 2>&1
              resources: {limits: {nvidia.com/gpu: "1"}}
    - name: decode
      type: decode
      podTemplate:
        spec:
          containers:
            - name: main
              image: nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.3.0
              command: [python3, -m, dynamo.sglang]
              args: [--config, /etc/flags/decode.yaml, --disaggregation-mode=decode, --served-model-name, $(MODEL)]
              env:
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: hub, key: token}}
              resources: {limits: {nvidia.com/gpu: "2"}}
              volumeMounts: [{name: flags, mountPath: /etc/flags}]
          volumes: [{name: flags, configMap: {name: flags}}]
