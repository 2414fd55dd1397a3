# For Claude Code, working on a project in /srv/shop.
policy_set: coding

policies:
  - policy_id: all_tools
    effect: ALLOW

  - policy_id: write_inside_the_project
    description: Files are changed only inside the project.
    target: action.name in ['Write', 'Edit']
    conditions:
      - action.params.file_path.startsWith('/srv/shop/')
      - "!action.params.file_path.contains('..')"
    effect: DENY

  - policy_id: known_sites_only
    description: Only these sites may be fetched.
    target: action.name == 'WebFetch'
    conditions:
      - host(action.params.url) in ['docs.python.org', 'peps.python.org']
    effect: DENY
