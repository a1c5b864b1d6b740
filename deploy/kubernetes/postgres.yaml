# The history store.
apiVersion: v1
kind: Service
metadata:
  name: perdure-postgres
spec:
  selector: {app.kubernetes.io/component: postgres}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: perdure-postgres
spec:
  serviceName: perdure-postgres
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/component: postgres}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        # PostgreSQL refuses a data folder that its group can write to.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: perdure}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: perdure, key: POSTGRES_PASSWORD}
            # A folder of its own, since the volume's root belongs to root.
            - {name: PGDATA, value: /var/lib/postgresql/data/history}
          ports:
            - {name: postgres, containerPort: 5432}
          # Over TCP, which the image keeps closed while it makes the database. There is no liveness
          # probe, since a restart would only begin a long recovery again.
          readinessProbe:
            exec:
              command: [pg_isready, --host, 127.0.0.1, --port, "5432", --username, perdure]
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: sockets, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
