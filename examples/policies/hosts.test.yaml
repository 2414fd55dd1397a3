cases:
  - name: hosts
    steps:
      - {call: http_get, params: {url: "https://pay.example.com/v1"}, expect: ALLOW}
      - {call: http_get, params: {url: "https://pay.example.com.example.net/"}, expect: DENY}
      - {call: http_get, params: {url: "https://ADMIN.example.com/"}, fired: [never_admin_hosts]}
      - {call: http_get, params: {url: "ftp://pay.example.com/"}, expect: DENY}
