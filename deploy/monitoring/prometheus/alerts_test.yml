# promtool test rules alerts_test.yml
# A value a minute: `1x9` is ten of them, for minutes 0 to 9, and `_x9` is nine that are missing.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy deployment with passing trouble raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="tidegate", instance="head:9400"}', values: 1x49 0 1x129}
      - {series: 'up{job="other", instance="head:9100"}', values: 0x180}
      - {series: 'tidegate_ready{deployment="v3.2"}', values: 1x49 stale 1x129}
      - {series: 'tidegate_state{deployment="v3.2", state="ready"}', values: 1x180}
      - {series: 'tidegate_state{deployment="v3.2", state="failed"}', values: 0x180}
      - {series: 'tidegate_restarts_total{deployment="v3.2", cause="died"}', values: 7x180}
      - {series: 'tidegate_restarts_total{deployment="v3.2", cause="out_of_memory"}', values: 2x49 stale 2x129}
      - {series: 'tidegate_max_chunk_tokens{deployment="v3.2"}', values: 8192x180}
      - {series: 'tidegate_knob_pinned{deployment="v3.2", knob="chunk_tokens"}', values: 0x180}
      - {series: 'tidegate_chunk_tokens{deployment="v3.2", node="a", rank="0"}', values: 7680x19 1024x9 7680x150}
      - {series: 'tidegate_prefill_held{deployment="v3.2", node="a", rank="0"}', values: 0x19 1x2 0x157}
      - {series: 'tidegate_memory_available_bytes{deployment="v3.2", node="a", rank="0"}', values: 4e9x19 1e9x2 4e9x157}
      - {series: 'tidegate_memory_floor_bytes{deployment="v3.2", node="a", rank="0"}', values: 2e9x180}
      - {series: 'tidegate_sample_age_seconds{deployment="v3.2", node="a", rank="0"}', values: 0.2x69 8 0.2x109}
      - {series: 'tidegate_transient_overruns_total{deployment="v3.2", node="a", rank="0"}', values: 0x29 3x150}
      - {series: 'tidegate_governor_faults_total{deployment="v3.2", node="a", rank="0"}', values: 0x180}
    promql_expr_test: &nothing_fires
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[4h])', eval_time: 3h, exp_samples: []}

  - name: a boot of 25 minutes raises nothing, whatever the ranks report meanwhile
    interval: 1m
    input_series:
      - {series: 'up{job="tidegate", instance="head:9400"}', values: 0 1x179}
      - {series: 'tidegate_ready{deployment="v3.2"}', values: _ 0x24 1x154}
      - {series: 'tidegate_state{deployment="v3.2", state="starting"}', values: _ 1x24 0x154}
      - {series: 'tidegate_state{deployment="v3.2", state="ready"}', values: _ 0x24 1x154}
      - {series: 'tidegate_state{deployment="v3.2", state="failed"}', values: _ 0x179}
      - {series: 'tidegate_restarts_total{deployment="v3.2", cause="out_of_memory"}', values: _ 0x179}
      - {series: 'tidegate_memory_available_bytes{deployment="v3.2", node="a", rank="0"}', values: _x15 1e9x10 4e9x154}
      - {series: 'tidegate_memory_floor_bytes{deployment="v3.2", node="a", rank="0"}', values: _x15 2e9x165}
      - {series: 'tidegate_sample_age_seconds{deployment="v3.2", node="a", rank="0"}', values: _x15 0+60x10 0.2x154}
      - {series: 'tidegate_governor_faults_total{deployment="v3.2", node="a", rank="0"}', values: _x15 0x165}
    promql_expr_test: *nothing_fires

  - name: two crashes, each with the longest back-off and a slow boot, raise nothing
    interval: 1m
    input_series:
      - {series: 'tidegate_ready{deployment="v3.2"}', values: 1x9 0x29 1x9 0x29 1x100}
      - {series: 'tidegate_restarts_total{deployment="v3.2", cause="died"}', values: 0x9 1x170}
      - {series: 'tidegate_restarts_total{deployment="v3.2", cause="lost"}', values: 0x49 1x130}
      - series: 'tidegate_transient_overruns_total{deployment="v3.2", node="a", rank="0"}'
        values: 50x9 stale _x29 0x9 stale _x29 0x100
    promql_expr_test: *nothing_fires

  - name: an operator's restarts and pinned chunk raise nothing
    interval: 1m
    input_series:
      - {series: 'tidegate_ready{deployment="v3.2"}', values: 1x9 0x11 1x9 0x11 1x9 0x11 1x114}
      - {series: 'tidegate_restarts_total{deployment="v3.2", cause="operator"}', values: 0x9 1x21 2x21 3x126}
      - {series: 'tidegate_max_chunk_tokens{deployment="v3.2"}', values: 8192x180}
      - {series: 'tidegate_knob_pinned{deployment="v3.2", knob="chunk_tokens"}', values: 1x180}
      - {series: 'tidegate_chunk_tokens{deployment="v3.2", node="a", rank="0"}', values: 512x180}
    promql_expr_test: *nothing_fires

  - name: a failure is remembered after the controller exits, until the next start
    interval: 1m
    input_series:
      - {series: 'up{job="tidegate", instance="head:9400"}', values: 1x10 0x18 1x5}
      - {series: 'tidegate_state{deployment="v3.2", state="starting"}', values: 1x9 0 stale _x18 1x5}
      - {series: 'tidegate_state{deployment="v3.2", state="failed"}', values: 0x9 1 stale _x18 0x5}
    alert_rule_test:
      - alertname: TidegateDeploymentFailed
        eval_time: 29m
        exp_alerts:
          - exp_labels: {severity: critical, deployment: v3.2}
            exp_annotations: {summary: v3.2 has failed and will not restart}
      - alertname: TidegateControllerDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: tidegate, instance: "head:9400"}
            exp_annotations: {summary: "No controller answers at head:9400"}
      - {alertname: TidegateDeploymentFailed, eval_time: 30m, exp_alerts: []}
      - {alertname: TidegateControllerDown, eval_time: 30m, exp_alerts: []}

  - name: a boot that hangs is reported, though a scrape was missed
    interval: 1m
    input_series:
      - {series: 'tidegate_ready{deployment="v3.2"}', values: 0x19 stale 0x29}
      - {series: 'tidegate_ready{deployment="chat"}', values: 1x50}
    alert_rule_test:
      - {alertname: TidegateNotServing, eval_time: 39m, exp_alerts: []}
      - alertname: TidegateNotServing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, deployment: v3.2}
            exp_annotations: {summary: v3.2 has not served for 40 minutes}

  - name: crashes of different causes add up to a loop, and one for memory is reported by itself
    interval: 1m
    input_series:
      - {series: 'tidegate_restarts_total{deployment="v3.2", cause="out_of_memory"}', values: 0x9 1x130}
      - {series: 'tidegate_restarts_total{deployment="v3.2", cause="stalled"}', values: 0x39 1x29 2x70}
    alert_rule_test:
      - alertname: TidegateOutOfMemory
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: v3.2 ran out of memory and was restarted}
      - {alertname: TidegateOutOfMemory, eval_time: 71m, exp_alerts: []}
      - {alertname: TidegateRestartLoop, eval_time: 69m, exp_alerts: []}
      - alertname: TidegateRestartLoop
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: critical, deployment: v3.2}
            exp_annotations: {summary: v3.2 has crashed 3 times in 2 hours}
      - {alertname: TidegateRestartLoop, eval_time: 131m, exp_alerts: []}

  - name: NaN is hidden once, later takes a restart, and then fails a request
    interval: 1m
    input_series:
      - {series: 'tidegate_nan_recomputes_total{deployment="v3.2", node="a", rank="0"}', values: 0x9 1x89 0x19 1x30}
      - {series: 'tidegate_nan_failed_requests_total{deployment="v3.2", node="a", rank="0"}', values: 0x119 1x30}
      - {series: 'tidegate_restarts_total{deployment="v3.2", cause="wrong_answers"}', values: 0x99 1x50}
    alert_rule_test:
      - {alertname: TidegateWrongAnswers, eval_time: 9m, exp_alerts: []}
      - alertname: TidegateWrongAnswers
        eval_time: 11m
        exp_alerts: &wrong
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: "v3.2 has had NaN logits or failed its canary, and hidden that from its clients"}
      - {alertname: TidegateWrongAnswers, eval_time: 90m, exp_alerts: []}
      - {alertname: TidegateWrongAnswers, eval_time: 101m, exp_alerts: *wrong}
      - {alertname: TidegateNanFailsRequests, eval_time: 119m, exp_alerts: []}
      - alertname: TidegateNanFailsRequests
        eval_time: 121m
        exp_alerts:
          - exp_labels: {severity: critical, deployment: v3.2}
            exp_annotations: {summary: "Requests to v3.2 fail for NaN logits, and a restart has not helped"}
      - {alertname: TidegateNanFailsRequests, eval_time: 140m, exp_alerts: []}

  - name: answers go bad, and the prefix cache stops hitting where it is turned on
    interval: 1m
    input_series:
      - {series: 'tidegate_repeating_answers_total{deployment="v3.2", node="a", rank="0"}', values: 0x69 1x9 2x70}
      - {series: 'tidegate_empty_answers_total{deployment="v3.2", node="a", rank="0"}', values: 0x89 1x60}
      - {series: 'tidegate_shared_prompts_total{deployment="v3.2", node="a", rank="0"}', values: 0+2x150}
      - {series: 'tidegate_shared_prompts_hit_total{deployment="v3.2", node="a", rank="0"}', values: 0+2x60 120x90}
      - {series: 'tidegate_shared_prompts_total{deployment="off", node="a", rank="0"}', values: 0+2x150}
      - {series: 'tidegate_shared_prompts_hit_total{deployment="off", node="a", rank="0"}', values: 0x150}
    alert_rule_test:
      - {alertname: TidegateSuspiciousAnswers, eval_time: 85m, exp_alerts: []}
      - alertname: TidegateSuspiciousAnswers
        eval_time: 91m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: "Several answers of v3.2 were empty, or repeated one token"}
      - {alertname: TidegatePrefixCacheMisses, eval_time: 70m, exp_alerts: []}
      - alertname: TidegatePrefixCacheMisses
        eval_time: 77m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: "The prefix cache of v3.2 has stopped hitting, though prompts share beginnings"}

  - name: a silent rank is named before the restart that it leads to
    interval: 1m
    input_series:
      - {series: 'tidegate_ready{deployment="v3.2"}', values: 1x3 0x6}
      - {series: 'tidegate_sample_age_seconds{deployment="v3.2", node="a", rank="0"}', values: 0.2x3 stale}
      - {series: 'tidegate_sample_age_seconds{deployment="v3.2", node="b", rank="1"}', values: 0.2x2 30 stale}
    alert_rule_test:
      - alertname: TidegateRankSilent
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2, node: b, rank: "1"}
            exp_annotations: {summary: Rank 1 of v3.2 has stopped reporting}

  - name: a fault is reported for half an hour, also one from before the first scrape
    interval: 1m
    input_series:
      - {series: 'tidegate_governor_faults_total{deployment="v3.2", node="a", rank="0"}', values: 1x19 stale 1x39 2x9}
    alert_rule_test:
      - alertname: TidegateGovernorFaults
        eval_time: 1m
        exp_alerts: &faults
          - exp_labels: {severity: warning, deployment: v3.2, node: a, rank: "0"}
            exp_annotations: {summary: The governor in rank 0 of v3.2 has had errors}
      - {alertname: TidegateGovernorFaults, eval_time: 31m, exp_alerts: []}
      - {alertname: TidegateGovernorFaults, eval_time: 50m, exp_alerts: []}
      - {alertname: TidegateGovernorFaults, eval_time: 61m, exp_alerts: *faults}

  - name: another process takes one rank's memory and keeps it
    interval: 1m
    input_series:
      - {series: 'tidegate_ready{deployment="v3.2"}', values: 1x40}
      - {series: 'tidegate_max_chunk_tokens{deployment="v3.2"}', values: 8192x40}
      - {series: 'tidegate_knob_pinned{deployment="v3.2", knob="chunk_tokens"}', values: 0x40}
      - {series: 'tidegate_knob_pinned{deployment="v3.2", knob="floor_bytes"}', values: 1x40}
      - {series: 'tidegate_memory_floor_bytes{deployment="v3.2", node="a", rank="0"}', values: 2147483648x40}
      - {series: 'tidegate_memory_floor_bytes{deployment="v3.2", node="b", rank="1"}', values: 2147483648x40}
      - {series: 'tidegate_memory_available_bytes{deployment="v3.2", node="a", rank="0"}', values: 4e9x40}
      - {series: 'tidegate_memory_available_bytes{deployment="v3.2", node="b", rank="1"}', values: 4e9x4 1610612736x35}
      - {series: 'tidegate_prefill_held{deployment="v3.2", node="a", rank="0"}', values: 0x4 1x35}
      - {series: 'tidegate_prefill_held{deployment="v3.2", node="b", rank="1"}', values: 0x4 1x35}
      - {series: 'tidegate_chunk_tokens{deployment="v3.2", node="a", rank="0"}', values: 8192x4 256x35}
      - {series: 'tidegate_chunk_tokens{deployment="v3.2", node="b", rank="1"}', values: 8192x4 256x35}
    alert_rule_test:
      - alertname: TidegateUnderFloor
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2, node: b, rank: "1"}
            exp_annotations: {summary: Rank 1 of v3.2 is 512MiB under the floor}
      - alertname: TidegatePrefillsHeld
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, deployment: v3.2}
            exp_annotations: {summary: v3.2 holds back prompts for lack of memory}
      - alertname: TidegateChunkThrottled
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: Memory pressure keeps the chunks of v3.2 at 256 tokens}

  - name: overruns that go on are counted once, not once for each rank
    interval: 1m
    input_series:
      - {series: 'tidegate_transient_overruns_total{deployment="v3.2", node="a", rank="0"}', values: 0+1x15}
      - {series: 'tidegate_transient_overruns_total{deployment="v3.2", node="b", rank="1"}', values: 0+1x15}
    alert_rule_test:
      - {alertname: TidegatePredictionOverruns, eval_time: 9m, exp_alerts: []}
      - alertname: TidegatePredictionOverruns
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: 10 prefill steps of v3.2 took more memory than predicted in an hour}

  - name: a long outage, as the gateway sees it
    interval: 1m
    input_series:
      - {series: 'tidegate_gateway_up{deployment="v3.2"}', values: 1x57 0x2}
      - {series: 'tidegate_gateway_held_requests{deployment="v3.2"}', values: 7x60}
      - {series: 'tidegate_gateway_failed_total{deployment="v3.2", reason="timed_out"}', values: 0x29 3x30}
      - {series: 'tidegate_gateway_failed_total{deployment="v3.2", reason="stopping"}', values: 0+1x60}
      - {series: 'tidegate_gateway_resumed_total{deployment="v3.2", how="continued"}', values: 0+1x60}
      - {series: 'tidegate_gateway_first_token_seconds_bucket{deployment="v3.2", le="60.0"}', values: 0+1x60}
      - {series: 'tidegate_gateway_first_token_seconds_bucket{deployment="v3.2", le="120.0"}', values: 0+3x60}
      - {series: 'tidegate_gateway_first_token_seconds_bucket{deployment="v3.2", le="+Inf"}', values: 0+3x60}
    alert_rule_test:
      - {alertname: TidegateRequestsHeld, eval_time: 24m, exp_alerts: []}
      - {alertname: TidegateRequestsFailed, eval_time: 29m, exp_alerts: []}
      - {alertname: TidegateStreamsResumedOften, eval_time: 25m, exp_alerts: []}
      - alertname: TidegateRequestsHeld
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: 7 requests are waiting for v3.2}
      - alertname: TidegateRequestsFailed
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2, reason: timed_out}
            exp_annotations: {summary: The gateway of v3.2 has ended requests with timed_out}
      - alertname: TidegateStreamsResumedOften
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: Requests to v3.2 keep being cut and resumed}
      - alertname: TidegateSlowFirstToken
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: Half of the streams of v3.2 wait more than a minute for their first token}
      - alertname: TidegateGatewayDown
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical, deployment: v3.2}
            exp_annotations: {summary: The endpoint of v3.2 does not answer}

  - name: a slow GPU is named with its node, and a restart for a leak is reported
    interval: 1m
    input_series:
      - {series: 'tidegate_gpu_slow{deployment="v3.2", node="a", rank="0"}', values: 0x4 1 0x74}
      - {series: 'tidegate_gpu_slow{deployment="v3.2", node="b", rank="1"}', values: 0x3 1x10 0x65}
      - {series: 'tidegate_restarts_total{deployment="v3.2", cause="leak"}', values: 0x9 1x70}
    alert_rule_test:
      - alertname: TidegateGpuSlow
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2, node: b, rank: "1"}
            exp_annotations: {summary: "The GPU of rank 1 on b runs at a low clock, and slows v3.2"}
      - {alertname: TidegateGpuSlow, eval_time: 16m, exp_alerts: []}
      - {alertname: TidegateMemoryLeak, eval_time: 9m, exp_alerts: []}
      - alertname: TidegateMemoryLeak
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: The engine of v3.2 leaked memory and was restarted}
      - {alertname: TidegateMemoryLeak, eval_time: 71m, exp_alerts: []}

  - name: the engine's errors count, and the requests that it rejects do not
    interval: 1m
    input_series:
      - {series: 'tidegate_gateway_engine_errors_total{deployment="v3.2", kind="4xx"}', values: 0+10x40}
      - {series: 'tidegate_gateway_engine_errors_total{deployment="v3.2", kind="5xx"}', values: 0x20 1+1x19}
    alert_rule_test:
      - {alertname: TidegateEngineErrors, eval_time: 22m, exp_alerts: []}
      - alertname: TidegateEngineErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: v3.2}
            exp_annotations: {summary: The engine of v3.2 keeps answering with errors}

  - name: one of two replicas does not come back, and its boots raise nothing else
    interval: 1m
    input_series:
      - {series: 'tidegate_ready{deployment="v3.2"}', values: 1x60}
      - {series: 'tidegate_wanted_replicas{deployment="v3.2"}', values: 2x60}
      - {series: 'tidegate_replica_ready{deployment="v3.2", replica="0"}', values: 1x60}
      - {series: 'tidegate_replica_ready{deployment="v3.2", replica="1"}', values: 1x9 0x50}
      - {series: 'tidegate_sample_age_seconds{deployment="v3.2", replica="1", node="b", rank="0"}', values: 0.2x9 90x50}
    alert_rule_test:
      - {alertname: TidegateReplicaDown, eval_time: 45m, exp_alerts: []}
      - {alertname: TidegateRankSilent, eval_time: 45m, exp_alerts: []}
      - alertname: TidegateReplicaDown
        eval_time: 55m
        exp_alerts:
          - exp_labels: {deployment: v3.2, severity: warning}
            exp_annotations: {summary: v3.2 has served with too few replicas for 40 minutes}
