"""From the network's logits to a track that holds still, with blinks and whether an eye is there."""
