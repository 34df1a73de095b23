"""Stop rules, and the certificate that bounds what they lose."""
