# Budgets for tokens and money, and a call rate.
policy_set: budgets

counters:
  - {name: tokens, stage: usage, add: usage.tokens, window: trace}
  - {name: user.model_cost, stage: usage, add: usage.cost, per: context.user.id, window: 24h}
  - {name: user.tool_cost, add: action.cost, per: context.user.id, window: 24h}
  - {name: calls, add: 1, per: [context.user.id, action.name], window: 1m}

policies:
  - policy_id: any_tool
    effect: ALLOW

  - policy_id: token_budget
    description: A trace that has used 100,000 tokens calls no more tools.
    conditions:
      - context.tokens < 100000
    effect: DENY

  - policy_id: cost_budget
    description: Models and tools together cost at most 5 a user in 24 hours.
    conditions:
      - context.user.model_cost + context.user.tool_cost + action.cost <= 5
    effect: DENY

  - policy_id: call_rate
    description: A user calls each tool at most 10 times a minute.
    conditions:
      - context.calls < 10
    effect: DENY
