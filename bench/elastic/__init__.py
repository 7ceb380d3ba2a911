"""Jobs whose hosts fail, join and leave."""
