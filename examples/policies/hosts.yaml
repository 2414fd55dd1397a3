# An allow list and a deny list of hosts.
policy_set: hosts

policies:
  - policy_id: company_hosts
    target: action.name == 'http_get'
    conditions:
      - host(action.params.url).endsWith('.example.com')
    effect: ALLOW

  - policy_id: never_admin_hosts
    target: action.name == 'http_get'
    conditions:
      - "!(host(action.params.url) in ['admin.example.com', 'vault.example.com'])"
    effect: DENY
