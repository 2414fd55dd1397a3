"""Where checked events go: ClickHouse, alert channels and exports."""
