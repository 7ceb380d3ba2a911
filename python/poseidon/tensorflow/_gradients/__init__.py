"""One variable's gradient: how it is read from the graph, and when it leaves."""
