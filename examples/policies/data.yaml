# Personal data in inputs and outputs, and the tables that a query may read.
policy_set: data

policies:
  - policy_id: any_tool
    effect: ALLOW

  - policy_id: no_secrets_in_instructions
    stage: instruction
    conditions:
      - "!('secret' in pii(text))"
    effect: DENY

  - policy_id: no_personal_data_to_search
    description: Nothing personal goes to the search engine.
    target: action.name == 'web_search'
    conditions:
      - pii(action.params) == []
    effect: DENY

  - policy_id: masked_tables_only
    target: action.name == 'run_sql'
    conditions:
      - tables(action.params.sql).all(name, name in ['orders', 'users_masked'])
    effect: DENY

  - policy_id: no_accounts_in_results
    description: A result that holds a card or account number is withheld.
    stage: result
    conditions:
      - "!pii(result).exists(kind, kind in ['card', 'iban'])"
    effect: DENY

  - policy_id: no_cards_in_answers
    stage: answer
    mode: audit
    conditions:
      - "!('card' in pii(text))"
    effect: ALERT
