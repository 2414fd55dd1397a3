# Who may call what. A call that no ALLOW policy permits is denied.
policy_set: permissions

policies:
  - policy_id: everyone_reads
    target: action.name in ['get_order', 'track_shipment']
    effect: ALLOW

  - policy_id: billing_agent_invoices
    description: Only the billing agent sends invoices, and only for staff.
    target: action.name == 'send_invoice'
    conditions:
      - agent == 'billing'
      - "'staff' in context.user.groups"
    effect: ALLOW
