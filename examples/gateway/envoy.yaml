# A sidecar for an agent's outgoing HTTP. Every request is first put to the gateway.
#
#   EXECPROOF_TOKEN=... envoy -c envoy.yaml
#   http_proxy=http://127.0.0.1:10000 ./agent
static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: 10000}}
      per_connection_buffer_limit_bytes: 8388608
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: agent
                route_config:
                  virtual_hosts:
                    # Route by the host that policies judge. Give each API its own entry and cluster.
                    - name: carrier
                      domains: [track.example.com]
                      routes: [{match: {prefix: /}, route: {cluster: carrier}}]
                http_filters:
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      failure_mode_allow: false
                      with_request_body: {max_request_bytes: 8388608, allow_partial_message: false}
                      allowed_headers:
                        patterns:
                          - exact: content-type
                          - exact: execproof-trace
                          - exact: execproof-approval
                          - exact: x-request-id
                          # The gateway refuses requests with these, so it must see them.
                          - exact: content-encoding
                          - prefix: x-http-method
                          - exact: x-method-override
                      http_service:
                        server_uri: {uri: execproof, cluster: execproof, timeout: 10s}
                        path_prefix: /v1/envoy/http
                        authorization_request:
                          headers_to_add:
                            - {key: execproof-token, value: "%ENVIRONMENT(EXECPROOF_TOKEN)%"}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: execproof
      load_assignment:
        cluster_name: execproof
        endpoints:
          - lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8788}}}}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          common_http_protocol_options: {idle_timeout: 60s} # before the gateway closes it, at 75 s
          explicit_http_config: {http_protocol_options: {}}
    - name: carrier
      load_assignment:
        cluster_name: carrier
        endpoints:
          - lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9000}}}}]
