package treasury

default allow := false

allow if {
	input.action.params.currency in {"EUR", "USD"}
	input.counters.paid_today + input.action.params.amount <= 10000
}
