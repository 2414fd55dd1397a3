"""Front doors to a Guard, for agents in other processes."""
