apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      terminationGracePeriodSeconds: 40 # more than drain_timeout
      containers:
        - name: shop
          image: shop
          ports:
            - containerPort: 8000
          env:
            # Two workers within 60% of the limit leave room for a third, as a replacement. With one worker, use 45%.
            - {name: WORKER_KILLER_POOL_MEMORY, value: "60%"}
          resources:
            limits: {memory: 1Gi}
          readinessProbe:
            httpGet: {path: /, port: 8000}
          securityContext:
            readOnlyRootFilesystem: true # pool state lives in /dev/shm
            runAsNonRoot: true
