"""Score the paths through a problem's graph by the energy that they transmit."""
