# A required order of steps.
policy_set: order

policies:
  - policy_id: any_tool
    effect: ALLOW

  - policy_id: verify_first
    description: Verify the customer, once a session, before changing an address.
    target: action.name == 'change_address'
    conditions:
      - succeeded('verify_identity', 'session')
    effect: DENY

  - policy_id: no_mail_after_browsing
    description: A trace that has read the open web sends no mail.
    target: action.name == 'send_email'
    conditions:
      - "!attempted('browse')"
    effect: DENY
