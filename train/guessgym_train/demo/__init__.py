"""The Gradio pages for trying a run. What users and models write is only ever shown as text."""
