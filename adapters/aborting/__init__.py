"""What both engines' HTTP servers do about requests that go on after their clients have left."""
