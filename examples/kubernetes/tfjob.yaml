# It needs version 1 of Kubeflow's training operator, and the secret of indexed-job.yaml.
# Kubeflow Trainer 2 has no TFJob.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: train
spec:
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: Never
      template: &task
        spec:
          terminationGracePeriodSeconds: 90
          containers:
            - name: tensorflow # Only a container of this name gets TF_CONFIG.
              image: poseidon
              command: [psd_run, --, psd_worker, --epochs=4]
              env:
                - name: POSEIDON_TOKEN
                  valueFrom:
                    secretKeyRef: {name: poseidon, key: token}
    Worker:
      replicas: 2
      restartPolicy: Never
      template: *task
    PS:
      replicas: 1
      restartPolicy: Never
      template: *task
