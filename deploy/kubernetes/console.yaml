apiVersion: v1
kind: Service
metadata:
  name: perdure-console
spec:
  selector: {app.kubernetes.io/component: console}
  ports:
    - {name: http, port: 8642}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-console
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: console}
  template:
    metadata:
      labels: {app.kubernetes.io/component: console}
    spec:
      automountServiceAccountToken: false
      # Links would put a variable named PERDURE_... in the environment for each service.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: tmp, emptyDir: {}}
      containers:
        - name: console
          image: perdure-app
          args: [console, --host, 0.0.0.0, --port, "8642"]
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
            - name: PERDURE_CONSOLE_TOKEN
              valueFrom:
                secretKeyRef: {name: perdure, key: PERDURE_CONSOLE_TOKEN}
          ports:
            - {name: http, containerPort: 8642}
          # Not HTTP: the console refuses a request that names the pod's address as its host.
          readinessProbe:
            tcpSocket: {port: http}
          livenessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 60
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
