"""Always-on checks. Each gathers facts about one kind of fault, and the supervisor judges them."""
