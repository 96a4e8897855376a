"""The run as a whole on its machine: its peak, what each case will need, and who may start when."""
