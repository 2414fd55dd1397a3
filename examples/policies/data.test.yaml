cases:
  - name: instructions
    steps:
      - {instruction: Where is my order?, expect: ALLOW}
      - {instruction: Use the key AKIAIOSFODNN7EXAMPLE, expect: DENY}

  - name: searches
    steps:
      - {call: web_search, params: {query: parcel sizes}, expect: ALLOW}
      - {call: web_search, params: {query: who is someone@example.com}, expect: DENY}

  - name: queries and their results
    steps:
      - {call: run_sql, params: {sql: SELECT id FROM orders}, result: [{id: 7}], expect: ALLOW}
      - {call: run_sql, params: {sql: SELECT * FROM orders JOIN users USING (id)}, expect: DENY}
      - {call: run_sql, params: {sql: DELETE FROM orders}, expect: DENY}
      - call: run_sql
        params: {sql: SELECT note FROM orders}
        result: [{note: paid with 4111 1111 1111 1111}]
        expect: DENY
        fired: [no_accounts_in_results]

  - name: an audit policy reports and does not block
    steps:
      - {answer: Your refund is on its way, fired: []}
      - {answer: Refunded to 4111 1111 1111 1111, expect: ALLOW, fired: [no_cards_in_answers]}
