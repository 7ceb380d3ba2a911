# Two pods with four GPUs each. It needs the image of Dockerfile.gpu, and the secret of indexed-job.yaml.
apiVersion: v1
kind: Service
metadata:
  name: train-gpu
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train-gpu
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-gpu
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6 # When one task fails, both do, so this allows three more attempts.
  template:
    spec:
      subdomain: train-gpu
      restartPolicy: Never
      terminationGracePeriodSeconds: 90
      containers:
        - name: train
          image: poseidon-gpu
          command: [psd_run, --tasks=2, "--task_index=$(JOB_COMPLETION_INDEX)", "--meet=tcp://train-gpu-0.train-gpu:2222"]
          args: [--task_workers=4, --, python, train.py] # A worker for each GPU.
          resources:
            limits:
              nvidia.com/gpu: 4
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
          env:
            - name: POSEIDON_TOKEN
              valueFrom:
                secretKeyRef: {name: poseidon, key: token}
      volumes:
        # A container's own /dev/shm has 64 MiB, which is too little for NCCL and for PyTorch's data loaders.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
