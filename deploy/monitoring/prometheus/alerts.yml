# docs/monitoring.md says what to do about each.
groups:
  - name: tidegate-serving
    rules:
      - alert: TidegateControllerDown
        expr: up{job="tidegate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No controller answers at {{ $labels.instance }}"

      # The controller exits soon after, so one sighting counts until the deployment is started again.
      - alert: TidegateDeploymentFailed
        expr: |
          max by (deployment) (max_over_time(tidegate_state{state="failed"}[1h])) == 1
          unless on (deployment) tidegate_state{state=~"starting|ready|restarting"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }} has failed and will not restart"

      # Longer than a back-off of 5 minutes and a boot of 25. The range keeps a missed scrape from resetting the wait.
      - alert: TidegateNotServing
        expr: max by (deployment) (last_over_time(tidegate_ready[2m])) == 0
        for: 40m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }} has not served for 40 minutes"

      - alert: TidegateReplicaDown
        expr: |
          sum by (deployment) (tidegate_replica_ready) < max by (deployment) (tidegate_wanted_replicas)
          and on (deployment) tidegate_ready == 1
        for: 40m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }} has served with too few replicas for 40 minutes"

      # Three slow boots fit in the range. `increase` extrapolates, hence the rounding.
      - alert: TidegateRestartLoop
        expr: round(sum by (deployment) (increase(tidegate_restarts_total{cause!="operator"}[2h]))) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }} has crashed {{ $value }} times in 2 hours"

      # At 60 s, half of the default stall_timeout_s, the controller restarts the engine and the series ends.
      - alert: TidegateRankSilent
        expr: |
          max by (deployment, model, replica, node, rank) (tidegate_sample_age_seconds) > 20
          and on (deployment) tidegate_ready == 1
          unless on (deployment, model, replica) tidegate_replica_ready == 0
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.deployment }} has stopped reporting"

      # Each launch counts from 0, so a restart for wrong answers has a term of its own.
      - alert: TidegateWrongAnswers
        expr: |
          max by (deployment) (increase(tidegate_nan_recomputes_total[1h])) > 0
          or max by (deployment) (increase(tidegate_restarts_total{cause="wrong_answers"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }} has had NaN logits or failed its canary, and hidden that from its clients"

      - alert: TidegateNanFailsRequests
        expr: max by (deployment) (increase(tidegate_nan_failed_requests_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Requests to {{ $labels.deployment }} fail for NaN logits, and a restart has not helped"

      - alert: TidegateSuspiciousAnswers
        expr: |
          sum by (deployment) (
            increase(tidegate_repeating_answers_total[1h]) + increase(tidegate_empty_answers_total[1h])
          ) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Several answers of {{ $labels.deployment }} were empty, or repeated one token"

      # A cache that has never hit in this launch is turned off, or has blocks that are longer than what prompts share.
      - alert: TidegatePrefixCacheMisses
        expr: |
          sum by (deployment) (increase(tidegate_shared_prompts_total[15m])) >= 10
          and sum by (deployment) (increase(tidegate_shared_prompts_hit_total[15m])) == 0
          and sum by (deployment) (tidegate_shared_prompts_hit_total) > 0
        labels: {severity: warning}
        annotations:
          summary: "The prefix cache of {{ $labels.deployment }} has stopped hitting, though prompts share beginnings"

      # A fault before the first scrape is no increase, so this compares with the count of half an hour ago.
      - alert: TidegateGovernorFaults
        expr: |
          max by (deployment, model, replica, node, rank) (
            tidegate_governor_faults_total > 0
            unless tidegate_governor_faults_total == last_over_time(tidegate_governor_faults_total[10m] offset 30m)
          )
        labels: {severity: warning}
        annotations:
          summary: "The governor in rank {{ $labels.rank }} of {{ $labels.deployment }} has had errors"

      # The controller waits for 30 s of load, and keeps its verdict while the GPU is idle.
      - alert: TidegateGpuSlow
        expr: max by (deployment, model, replica, node, rank) (tidegate_gpu_slow) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The GPU of rank {{ $labels.rank }} on {{ $labels.node }} runs at a low clock, and slows {{ $labels.deployment }}"

  - name: tidegate-memory
    rules:
      - alert: TidegateMemoryLeak
        expr: sum by (deployment) (increase(tidegate_restarts_total{cause="leak"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.deployment }} leaked memory and was restarted"

      - alert: TidegateOutOfMemory
        expr: sum by (deployment) (increase(tidegate_restarts_total{cause="out_of_memory"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }} ran out of memory and was restarted"

      - alert: TidegateUnderFloor
        expr: |
          max by (deployment, model, replica, node, rank) (tidegate_memory_floor_bytes - tidegate_memory_available_bytes) > 0
          and on (deployment) tidegate_ready == 1
          unless on (deployment, model, replica) tidegate_replica_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.deployment }} is {{ $value | humanize1024 }}B under the floor"

      - alert: TidegatePrefillsHeld
        expr: max by (deployment) (tidegate_prefill_held) == 1 and on (deployment) tidegate_ready == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }} holds back prompts for lack of memory"

      # Half, because the engine's alignment alone can keep the chunk a little under the budget's.
      - alert: TidegateChunkThrottled
        expr: |
          max by (deployment, model, replica) (tidegate_chunk_tokens)
          <= max by (deployment, model, replica) (tidegate_max_chunk_tokens) / 2
          and on (deployment) tidegate_ready == 1
          unless on (deployment) tidegate_knob_pinned{knob="chunk_tokens"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Memory pressure keeps the chunks of {{ $labels.deployment }} at {{ $value }} tokens"

      # The governor learns from an overrun, so a few are no news.
      - alert: TidegatePredictionOverruns
        expr: round(max by (deployment) (increase(tidegate_transient_overruns_total[1h]))) >= 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} prefill steps of {{ $labels.deployment }} took more memory than predicted in an hour"

      - alert: TidegateGatewayDown
        expr: max by (deployment) (tidegate_gateway_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The endpoint of {{ $labels.deployment }} does not answer"

      - alert: TidegateRequestsFailed
        expr: sum by (deployment, reason) (increase(tidegate_gateway_failed_total{reason!="stopping"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The gateway of {{ $labels.deployment }} has ended requests with {{ $labels.reason }}"

      - alert: TidegateEngineErrors
        expr: sum by (deployment) (increase(tidegate_gateway_engine_errors_total{kind!="4xx"}[15m])) >= 5
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.deployment }} keeps answering with errors"

      # A request waits for 30 minutes by default.
      - alert: TidegateRequestsHeld
        expr: max by (deployment) (tidegate_gateway_held_requests) > 0
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requests are waiting for {{ $labels.deployment }}"

      - alert: TidegateStreamsResumedOften
        expr: |
          count_over_time((sum by (deployment) (increase(tidegate_gateway_resumed_total[10m])) > 0)[2h:10m]) >= 4
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.deployment }} keep being cut and resumed"

      - alert: TidegateSlowFirstToken
        expr: |
          histogram_quantile(0.5, sum by (deployment, le) (rate(tidegate_gateway_first_token_seconds_bucket[10m]))) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Half of the streams of {{ $labels.deployment }} wait more than a minute for their first token"
