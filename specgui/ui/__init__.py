"""The Gradio front. Logic and HTML are in plain modules; the `*_panel` modules wire them to Gradio."""
