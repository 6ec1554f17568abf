groups:
  - name: stowq
    rules:
      - alert: StowqDeadLetters
        expr: stowq_dead_letters > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} dead letters: run stowq dead list {{ $labels.directory }}"

      - alert: StowqBacklogIsOld
        expr: stowq_oldest_age_seconds{group!=""} > 900
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "A message in {{ $labels.directory }} has waited {{ $value | humanizeDuration }}"

      - alert: StowqBacklogGrows
        expr: stowq_ready_messages{group!=""} > 1000 and deriv(stowq_ready_messages[15m]) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "The readers of {{ $labels.directory }} are not keeping up"

      - alert: StowqMessagesDropped
        expr: increase(stowq_dropped_total[10m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "A limit of {{ $labels.directory }} is dropping messages"

      - alert: StowqMessagesExpired
        expr: increase(stowq_expired_total[10m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "Messages in {{ $labels.directory }} expire before a reader gets to them"

      - alert: StowqNoWorkers
        expr: stowq_workers == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "No worker runs the jobs or the schedules of {{ $labels.directory }}"

      - alert: StowqTaskFails
        expr: rate(stowq_job_failures_total[10m]) > rate(stowq_job_successes_total[10m])
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Most attempts of {{ $labels.task }} fail: see stowq job list {{ $labels.directory }}"

      - alert: StowqLeftPaused
        expr: stowq_paused == 1
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "Paused for an hour: run stowq resume {{ $labels.directory }}"

      - alert: StowqUnreadable
        expr: stowq_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "Unreadable: run stowq stats, then stowq verify, on {{ $labels.directory }}"

      - alert: StowqNotScraped
        expr: absent(stowq_up)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "No stowq metrics arrive, so no other stowq alert can fire"
