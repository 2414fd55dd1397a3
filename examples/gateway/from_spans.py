"""An agent that only emits OpenTelemetry spans. Its calls are audited afterwards, not stopped.

It needs: pip install opentelemetry-sdk opentelemetry-exporter-otlp-proto-http
"""

import json
import subprocess

from local_gateway import EXECPROOF, local_gateway
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

with local_gateway() as (url, token):
    provider = TracerProvider()
    exporter = OTLPSpanExporter(f"{url}/v1/traces", headers={"Authorization": f"Bearer {token}"})
    provider.add_span_processor(BatchSpanProcessor(exporter))
    tracer = provider.get_tracer("shop")
    with tracer.start_as_current_span("invoke_agent support"):
        for amount in 900, 80:
            with tracer.start_as_current_span("execute_tool refund") as span:
                span.set_attribute("gen_ai.operation.name", "execute_tool")
                span.set_attribute(
                    "gen_ai.tool.call.arguments", json.dumps({"order": "123", "amount": amount})
                )
                span.set_attribute("gen_ai.tool.call.result", f"paid {amount}")
    provider.shutdown()

subprocess.run([*EXECPROOF, "query", "SELECT agent, tool, policy_id, blocked FROM violations"], check=True)
