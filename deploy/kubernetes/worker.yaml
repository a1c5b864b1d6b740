apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-worker
spec:
  # The autoscaler sets the replicas.
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # --grace, and time to hand the actors back.
      terminationGracePeriodSeconds: 330
      automountServiceAccountToken: false
      # Links would put a variable named PERDURE_... in the environment for each service.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: tmp, emptyDir: {}}
      containers:
        - name: worker
          image: perdure-app
          args: [worker, --concurrency, "256", --grace, "300", --metrics-host, 0.0.0.0, --metrics-port, "9464"]
          envFrom:
            - configMapRef: {name: perdure-app}
            - secretRef: {name: perdure-app, optional: true}
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: perdure, key: REDIS_PASSWORD}
            - name: PERDURE_URL
              value: redis://:$(REDIS_PASSWORD)@perdure-redis:6379
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: perdure, key: POSTGRES_PASSWORD}
            - name: PERDURE_HISTORY_URL
              value: postgresql://perdure:$(POSTGRES_PASSWORD)@perdure-postgres:5432/perdure
            - name: PERDURE_SEAL_KEY
              valueFrom:
                secretKeyRef: {name: perdure, key: PERDURE_SEAL_KEY}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: perdure-worker
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
