"""What joins the studies to their user: explorers, single points, and a paper's files."""
