"""Tables, figures, the HTML page and W&B, all made from the files that jobs leave."""
