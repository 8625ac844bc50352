"""The torch modules that a search makes: members, their mixture, and the whole ensemble."""
