policy_set: conformance

counters:
  - name: refunded
    target: action.name == 'refund'
    add: action.params.amount
    per: context.user.id
    window: day

policies:
  - policy_id: known_tools
    target: action.name in ['refund', 'unlock', 'look_up', 'close_account', 'crash', 'delegate']
    effect: ALLOW

  - policy_id: refund_limit
    description: At most 500 a refund and 1000 a day.
    target: action.name == 'refund'
    conditions:
      - action.params.amount <= 500
      - context.refunded + action.params.amount <= 1000
    effect: DENY

  # The text "13" is not the number 13, so this holds only if it sees what the tool receives.
  - policy_id: not_the_vault
    target: action.name == 'unlock'
    conditions:
      - action.params.door != 13
    effect: DENY

  - policy_id: no_cards_in_results
    stage: result
    conditions:
      - "!('card' in pii(result))"
    effect: DENY

  - policy_id: a_person_closes_accounts
    target: action.name == 'close_account'
    effect: REQUIRE_APPROVAL
