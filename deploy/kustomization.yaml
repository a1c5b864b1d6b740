# docs/production.md#deploying has the commands, and the Secret to create first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - kubernetes/redis.yaml
  - kubernetes/postgres.yaml
  - kubernetes/worker.yaml
  - kubernetes/console.yaml
  - kubernetes/autoscaler.yaml

labels:
  - pairs: {app.kubernetes.io/name: perdure}
    includeSelectors: true

images:
  - name: perdure-app
    newTag: "0.2.0"

configMapGenerator:
  - name: perdure-redis
    files: [redis.conf, repair-log.sh]
  - name: perdure-app
    literals:
      - PERDURE_APP=main:app
      # The name given to App(), by which the autoscaler finds its metric.
      - APP_NAME=example

replacements:
  - source: {kind: ConfigMap, name: perdure-app, fieldPath: data.APP_NAME}
    targets:
      - select: {kind: HorizontalPodAutoscaler}
        fieldPaths: [spec.metrics.0.external.metric.selector.matchLabels.app]
