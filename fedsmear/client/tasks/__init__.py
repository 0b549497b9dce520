"""What a lab computes. Only the gate calls these, and only it turns a result into a reply."""
