# Four pods, each with a store and a trainer rank. The two containers share a network namespace,
# which lets the trainer read batches from the store through shared memory.
#   bpb cluster init cluster --dataset /datasets/graph --copies 2 \
#     --stores bpb-0.bpb:7700,bpb-1.bpb:7700,bpb-2.bpb:7700,bpb-3.bpb:7700
#   kubectl create secret generic bpb --from-file cluster/cluster.toml --from-file cluster/keys
apiVersion: v1
kind: Service
metadata:
  name: bpb
spec:
  clusterIP: None
  # Stores must connect to each other before they become ready.
  publishNotReadyAddresses: true
  selector: {app: bpb}
  ports:
    - {name: quic, port: 7700, protocol: UDP}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: bpb
spec:
  serviceName: bpb
  replicas: 4
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: bpb}
  template:
    metadata:
      labels: {app: bpb}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: bpb}
      containers:
        - name: store
          image: bpb-store
          args: [/etc/bpb/cluster.toml, --id=$(RANK), --data=/data, "--listen=0.0.0.0:7700", "--metrics=0.0.0.0:9100"]
          env:
            - &rank
              name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          resources:
            limits: {memory: 64Gi}
          readinessProbe:
            httpGet: {path: /health, port: 9100}
          volumeMounts:
            - &cluster-file {name: cluster, mountPath: /etc/bpb/cluster.toml, subPath: cluster.toml}
            - &keys {name: cluster, mountPath: /etc/bpb/keys}
            - {name: datasets, mountPath: /datasets, readOnly: true}
            - {name: data, mountPath: /data}
        # A rank that fails is restarted, and all of them resume together.
        # Kubernetes restarts a failed rank, and all ranks then resume together.
          image: bpb-trainer
          command: [bash, -c]
          args:
            - |
              bpb-train /etc/bpb/cluster.toml --out /data/run --resume --start-timeout 600 &
              trap 'kill $!; wait; exit' TERM
              wait $! || exit
              sleep infinity & wait
          env:
            - *rank
            - {name: WORLD_SIZE, value: "4"}
            - {name: MASTER_ADDR, value: bpb-0.bpb}
            - {name: MASTER_PORT, value: "29500"}
          volumeMounts:
            - *cluster-file
            - *keys
            - {name: data, mountPath: /data}
      volumes:
        - name: cluster
          secret: {secretName: bpb, defaultMode: 0440}
        - name: datasets
          persistentVolumeClaim: {claimName: datasets}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 500Gi}
