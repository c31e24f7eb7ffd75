groups:
  - name: gradmesh
    rules:
      - alert: GradmeshCoordinatorDown
        expr: up{job="gradmesh-coordinator"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The coordinator at {{ $labels.instance }} does not answer
          description: >-
            Running jobs keep training, but no job can start or recover, and alerts about jobs and
            workers cannot fire. Restart the coordinator with the same storage and address.

      - alert: GradmeshCoordinatorMissing
        # This covers a coordinator with no scrape to fail, such as a pod that is not scheduled.
        expr: (count(up{job="gradmesh-coordinator"}) or vector(0)) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus finds no coordinator to scrape
          description: >-
            Alerts about jobs and workers cannot fire. Check that the coordinator is running, and
            that its scrape job in Prometheus is named gradmesh-coordinator.

      - alert: GradmeshWorkerLost
        expr: gradmesh_worker_lost == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} is lost
          description: >-
            The worker was killed, froze or lost its network. Its jobs restart from their
            checkpoints once other workers have room. Check its host and its log.

      - alert: GradmeshJobStalled
        expr: gradmesh_job_step_age_seconds > 600
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            Job {{ $labels.job_id }}{{ with $labels.job_name }} ({{ . }}){{ end }} has made no step
            for {{ $value | humanizeDuration }}
          description: >-
            The job may be hung, and still holds its CPUs or GPUs. A long evaluation or checkpoint
            also causes this alert. See `gradmesh logs {{ $labels.job_id }}`.

      - alert: GradmeshStraggler
        # The median ignores spikes and dips. `and` ends the alert as soon as the job stops.
        expr: >-
          (quantile_over_time(0.5, gradmesh_job_slowest_rank_ratio[5m])
          and gradmesh_job_slowest_rank_ratio) > 1.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            In job {{ $labels.job_id }}{{ with $labels.job_name }} ({{ . }}){{ end }}, rank
            {{ range printf "gradmesh_job_slowest_rank{job_id=%q}" $labels.job_id | query -}}
            {{ .Value }}{{ end }} takes {{ printf "%.1f" $value }} times as long as the others
          description: >-
            The other ranks wait for this one in every step. `gradmesh watch {{ $labels.job_id }}`
            shows whether its data loading, compute or optimizer step is slow.

      - alert: GradmeshCheckpointStale
        expr: gradmesh_job_checkpoint_age_seconds > 1800
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.job_id }}{{ with $labels.job_name }} ({{ . }}){{ end }} has saved no
            checkpoint for {{ $value | humanizeDuration }}
          description: >-
            A failure would lose that much training. `gradmesh status {{ $labels.job_id }}` warns of
            a full disk, and `gradmesh checkpoint {{ $labels.job_id }}` saves one now.

      - alert: GradmeshLossNotFinite
        # A skipped mixed_float16 step sets the gauge until the next step, however long that takes.
        # The alert therefore also needs the job to have failed, or to keep stepping.
        expr: >-
          (gradmesh_job_loss_not_finite and on (job_id)
          (gradmesh_job_info{state="failed"} or changes(gradmesh_job_step[1m]) > 0)) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            The loss of job {{ $labels.job_id }}{{ with $labels.job_name }} ({{ . }}){{ end }} is not
            finite
          description: >-
            The job has failed, or skips every step. Try a lower learning rate or gradient
            clipping. See `gradmesh logs {{ $labels.job_id }}`.
