cases:
  - name: tokens
    user: {id: u1}
    steps:
      - usage: {model: m, input_tokens: 90000, output_tokens: 9999, cost: 0.3}
      - {call: search, expect: ALLOW}
      - usage: {model: m, input_tokens: 1, output_tokens: 0, cost: 0}
      - {call: search, fired: [token_budget]}

  - name: a tool's estimate counts before it runs
    user: {id: u1}
    steps:
      - usage: {model: m, input_tokens: 10, output_tokens: 10, cost: 4.7}
      - {call: render_video, cost: 0.1, repeat: 3, expect: ALLOW}
      - {call: render_video, cost: 0.01, fired: [cost_budget]}
      - {call: render_video, cost: 5, after: 24h, expect: ALLOW}

  - name: rate
    user: {id: u1}
    steps:
      - {call: search, repeat: 10, expect: ALLOW}
      - {call: search, after: 59s, fired: [call_rate]}
      - {call: translate, expect: ALLOW}
      - {call: search, after: 1s, expect: ALLOW}
