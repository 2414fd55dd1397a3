policies:
  - policy_id: support_tools
    target: action.name in ['refund', 'http_get']
    effect: ALLOW

  - policy_id: refund_limit
    description: At most 500 a refund.
    target: action.name == 'refund'
    conditions:
      - action.params.amount <= 500
    effect: DENY

  - policy_id: tracking_only
    description: Only the carrier's tracking pages may be read.
    target: action.name == 'http_get'
    conditions:
      - action.params.host == 'track.example.com' && action.params.path.startsWith('/parcels/')
    effect: DENY
