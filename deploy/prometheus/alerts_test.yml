# Run with `promtool test rules alerts_test.yml`. A check with no exp_alerts expects silence.
rule_files: [alerts.yml]
evaluation_interval: 15s

tests:
  - name: the coordinator is down, and not just restarting
    interval: 1m
    input_series:
      - {series: 'up{job="gradmesh-coordinator", instance="head:7471"}', values: 1 0 1 0 0 1}
      - {series: 'up{job="gradmesh-worker", instance="node:7472"}', values: 0x5}
    alert_rule_test:
      - {alertname: GradmeshCoordinatorDown, eval_time: 1m45s}
      - alertname: GradmeshCoordinatorDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: gradmesh-coordinator, instance: "head:7471"}
            exp_annotations:
              summary: The coordinator at head:7471 does not answer
              description: >-
                Running jobs keep training, but no job can start or recover, and alerts about jobs
                and workers cannot fire. Restart the coordinator with the same storage and address.
      - {alertname: GradmeshCoordinatorDown, eval_time: 5m}

  - name: the coordinator is no target at all
    interval: 1m
    input_series:
      - {series: 'up{job="gradmesh-coordinator"}', values: 0x6 stale _x6 1}
      - {series: 'up{job="gradmesh-worker"}', values: 1x14}
    alert_rule_test:
      - {alertname: GradmeshCoordinatorMissing, eval_time: 6m}
      - {alertname: GradmeshCoordinatorMissing, eval_time: 11m}
      - alertname: GradmeshCoordinatorMissing
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus finds no coordinator to scrape
              description: >-
                Alerts about jobs and workers cannot fire. Check that the coordinator is running,
                and that its scrape job in Prometheus is named gradmesh-coordinator.
      - {alertname: GradmeshCoordinatorMissing, eval_time: 14m}

  - name: a worker is lost until it is back
    interval: 1m
    input_series:
      - {series: 'gradmesh_worker_lost{worker="node-1"}', values: 0 1 1 1 0}
      - {series: 'gradmesh_worker_lost{worker="restarted"}', values: 0 0 1 0 0}
      - {series: 'gradmesh_worker_lost{worker="stopped"}', values: 0 stale}
    alert_rule_test:
      - alertname: GradmeshWorkerLost
        eval_time: 2m45s
        exp_alerts:
          - exp_labels: {severity: warning, worker: node-1}
            exp_annotations:
              summary: Worker node-1 is lost
              description: >-
                The worker was killed, froze or lost its network. Its jobs restart from their
                checkpoints once other workers have room. Check its host and its log.
      - {alertname: GradmeshWorkerLost, eval_time: 4m}

  - name: a job stalls, and another evaluates for eight minutes
    interval: 1m
    input_series:
      - {series: 'gradmesh_job_step_age_seconds{job_id="1", job_name="a"}', values: 0+60x12 0}
      - {series: 'gradmesh_job_step_age_seconds{job_id="2", job_name="b"}', values: 0x3 0+60x8 0}
    alert_rule_test:
      - {alertname: GradmeshJobStalled, eval_time: 10m}
      - alertname: GradmeshJobStalled
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: "1", job_name: a}
            exp_annotations:
              summary: Job 1 (a) has made no step for 12m 0s
              description: >-
                The job may be hung, and still holds its CPUs or GPUs. A long evaluation or
                checkpoint also causes this alert. See `gradmesh logs 1`.
      - {alertname: GradmeshJobStalled, eval_time: 13m}

  - name: a rank is slow but for one dip, and one of another job has a spike
    interval: 1m
    input_series:
      - series: gradmesh_job_slowest_rank_ratio{job_id="1", job_name="a"}
        values: 2 2 2 1 2 2 2 2 stale
      - series: gradmesh_job_slowest_rank_ratio{job_id="2", job_name="b"}
        values: 1.1 1.1 30 1.1x5
      - {series: 'gradmesh_job_slowest_rank{job_id="1", job_name="a"}', values: 3x7}
      - {series: 'gradmesh_job_slowest_rank{job_id="2", job_name="b"}', values: 0x7}
    alert_rule_test:
      - {alertname: GradmeshStraggler, eval_time: 4m}
      - alertname: GradmeshStraggler
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: "1", job_name: a}
            exp_annotations:
              summary: In job 1 (a), rank 3 takes 2.0 times as long as the others
              description: >-
                The other ranks wait for this one in every step. `gradmesh watch 1` shows whether
                its data loading, compute or optimizer step is slow.
      - {alertname: GradmeshStraggler, eval_time: 8m}

  - name: a checkpoint is stale, and another job saves every twenty minutes
    interval: 1m
    input_series:
      - series: gradmesh_job_checkpoint_age_seconds{job_id="1", job_name="a"}
        values: 0+60x35 0
      - series: gradmesh_job_checkpoint_age_seconds{job_id="2", job_name="b"}
        values: 0+60x19 0+60x19
    alert_rule_test:
      - {alertname: GradmeshCheckpointStale, eval_time: 30m}
      - alertname: GradmeshCheckpointStale
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: "1", job_name: a}
            exp_annotations:
              summary: Job 1 (a) has saved no checkpoint for 35m 0s
              description: >-
                A failure would lose that much training. `gradmesh status 1` warns of a full disk,
                and `gradmesh checkpoint 1` saves one now.
      - {alertname: GradmeshCheckpointStale, eval_time: 36m}

  - name: a job fails for its loss, and its series expire
    interval: 1m
    input_series:
      - {series: 'gradmesh_job_loss_not_finite{job_id="1", job_name="a"}', values: 0 1x4 stale}
      - {series: 'gradmesh_job_step{job_id="1", job_name="a"}', values: 7x5 stale}
      - {series: 'gradmesh_job_info{job_id="1", state="failed"}', values: _ 1x4 stale}
    alert_rule_test:
      - alertname: GradmeshLossNotFinite
        eval_time: 3m
        exp_alerts: &not_finite
          - exp_labels: {severity: critical, job_id: "1", job_name: a}
            exp_annotations:
              summary: The loss of job 1 (a) is not finite
              description: >-
                The job has failed, or skips every step. Try a lower learning rate or gradient
                clipping. See `gradmesh logs 1`.
      - {alertname: GradmeshLossNotFinite, eval_time: 6m}

  - name: a job has no name, as for another Unix user's Prometheus on loopback
    interval: 1m
    input_series:
      - {series: 'gradmesh_job_loss_not_finite{job_id="1"}', values: 1x4}
      - {series: 'gradmesh_job_info{job_id="1", state="failed"}', values: 1x4}
    alert_rule_test:
      - alertname: GradmeshLossNotFinite
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: "1"}
            exp_annotations:
              summary: The loss of job 1 is not finite
              description: >-
                The job has failed, or skips every step. Try a lower learning rate or gradient
                clipping. See `gradmesh logs 1`.

  - name: one job skips every step, two skip a single one, and one fails for another cause
    interval: 15s
    input_series:
      - {series: 'gradmesh_job_loss_not_finite{job_id="1", job_name="a"}', values: 0 1x20}
      - {series: 'gradmesh_job_step{job_id="1", job_name="a"}', values: 0+100x21}
      - {series: 'gradmesh_job_loss_not_finite{job_id="2", job_name="fast"}', values: 0x11 1 0x8}
      - {series: 'gradmesh_job_step{job_id="2", job_name="fast"}', values: 0+100x21}
      - {series: 'gradmesh_job_loss_not_finite{job_id="3", job_name="slow"}', values: 0 1x20}
      - {series: 'gradmesh_job_step{job_id="3", job_name="slow"}', values: 7 8x20}
      - {series: 'gradmesh_job_loss_not_finite{job_id="4", job_name="killed"}', values: 0x21}
      - {series: 'gradmesh_job_info{job_id="4", state="failed"}', values: 1x21}
    alert_rule_test:
      - {alertname: GradmeshLossNotFinite, eval_time: 1m}
      - {alertname: GradmeshLossNotFinite, eval_time: 2m15s, exp_alerts: *not_finite}
      - {alertname: GradmeshLossNotFinite, eval_time: 3m, exp_alerts: *not_finite}
