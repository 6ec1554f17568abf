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
