"""What both engines' HTTP servers do so that the gateway can resume a stream."""
